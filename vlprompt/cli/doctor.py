"""The command that checks this machine."""

import argparse

from vlprompt.cli.arguments import DEVICE, arg, command


@command("doctor", DEVICE, arg("--backbone", default="ViT-B/16", help="its architecture, with random weights"))
def doctor(args: argparse.Namespace) -> int:
    """Check each fast path on this device against the plain one, and time both."""
    from tabulate import tabulate
    from tqdm import tqdm

    from vlprompt.tools.doctor import Examination, installation

    print("```", *installation(), sep="\n", flush=True)  # first, since the device may be refused
    try:
        examination = Examination(args.device, args.backbone)
        print(examination.describe(), end="\n\n", flush=True)
        findings = [examination.check(name) for name in tqdm(examination.paths(), leave=False, disable=None)]
        rows = [finding.row() for finding in findings]
        print(tabulate(rows, ["fast path", "", "difference", "plain ms", "fast ms", "speed-up"], disable_numparse=True))
        for finding in findings:
            if finding.fault:
                print(f"{finding.name}: {finding.fault}")
    finally:
        print("```")
    return 1 if any(finding.fault for finding in findings) else 0
