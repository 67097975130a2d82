"""Commands that convert and inspect files of learned prompts."""

import argparse
from pathlib import Path

from vlprompt.cli.arguments import (
    ACCEPT,
    BACKBONE,
    CLASSES,
    FILE,
    FORCE,
    NAMES,
    PAIRS,
    PLUGIN,
    arg,
    class_names,
    command,
    positive,
)
from vlprompt.errors import some


@command(
    "import",
    arg("checkpoint", type=Path, help="a model.pth.tar-N file, or the output folder that holds it"),
    FILE,
    arg("--trainer", default="", help="default: from the run's log.txt, or else from the tensors"),
    BACKBONE,
    arg("--load-epoch", type=int),
    CLASSES,
    arg("--trained-on", default="", metavar="DATASET", help="for results to show"),
    FORCE,
    PAIRS,
)
def import_checkpoint(args: argparse.Namespace) -> None:
    """Convert a checkpoint of the original CoOp, MaPLe, PromptSRC or POMP code."""
    from vlprompt import files
    from vlprompt.interop.importing import convert
    from vlprompt.settings import schema

    files.refuse_to_replace(args.output, args.force)
    flags = {"TRAINER.NAME": args.trainer, "MODEL.BACKBONE.NAME": args.backbone}
    settings = {**{key: value for key, value in flags.items() if value}, **schema.pairs(args.pairs)}
    prompts = convert(
        args.checkpoint, args.load_epoch, list(class_names(args.classes) or ()), args.trained_on, settings
    )
    prompts.save(args.output)
    print(f"Tokens: {prompts.layout}")
    print(f"Wrote {args.output}: {prompts.method} on {prompts.backbone}, {len(prompts.labels):,} classes")


@command(
    "export",
    arg("prompts", help="a prompt file, or a run's folder"),
    FILE,
    CLASSES,
    NAMES,
    arg("--backbone", default="", help="where local weights have moved to"),
    ACCEPT,
    FORCE,
    PLUGIN,
)
def export(args: argparse.Namespace) -> None:
    """Write class weights for stock open_clip (.safetensors), or the whole classifier (.onnx)."""
    from vlprompt import files
    from vlprompt.interop.checkpoints import locate
    from vlprompt.tools.export import export
    from vlprompt.tools.outputs import check_output
    from vlprompt.tools.predictor import load

    inputs = [locate(Path(args.prompts).expanduser()), *(args.classes or []), args.names or "", *args.plugin]
    check_output(args.output, inputs)
    files.refuse_to_replace(args.output, args.force)
    classes = class_names(args.classes, args.names, least=2)
    export(load(args.prompts, classes, backbone=args.backbone, device="cpu", accept=args.accept), args.output)
    print(f"Wrote {args.output}")


@command(
    "inspect", arg("prompts", help="a prompt file, or a run's folder"), arg("--words", type=positive, default=5), PLUGIN
)
def inspect(args: argparse.Namespace) -> None:
    """Show what a prompt file holds, and the words nearest to its text prompts."""
    import torch
    from tabulate import tabulate

    from vlprompt.interop.checkpoints import read_standalone
    from vlprompt.tools.predictor import method_of

    prompts = read_standalone(args.prompts)
    stages = [", ".join(f"{key} {value}" for key, value in stage.items()) for stage in prompts.trained_on]
    count = sum(tensor.numel() for tensor in prompts.tensors.values())
    facts = {
        "method": prompts.method,
        "backbone": prompts.backbone,
        "size": f"{count:,} parameters, {prompts.path.stat().st_size:,} bytes",
        "trained on": "; then ".join(stages) or "nothing",
        "epoch": prompts.epoch,
        "classes": f"{len(prompts.labels):,}: {some(prompts.labels)}",
        "tokens": prompts.layout,
        "tensors": some([f"{name} {list(tensor.shape)}" for name, tensor in prompts.tensors.items()], 8),
    }
    print(tabulate(facts.items(), tablefmt="plain", disable_numparse=True))
    if "[1]" not in prompts.layout:
        return
    _, model = method_of(prompts, device="cpu", accept=True)
    own = model.text_prompts()
    vectors = own.input if own else model.get_parameter("ctx") if "ctx" in prompts.tensors else torch.empty(0, 0)
    print("\nNearest words, by Euclidean distance:")
    for slot, vector in enumerate(vectors.detach().flatten(end_dim=-2)[: prompts.layout.count("[")], 1):
        distances = (model.clip.text.stock.token_embedding.weight - vector).norm(dim=-1)
        near, tokens = (part.tolist() for part in distances.topk(min(args.words, len(distances)), largest=False))
        print(
            f"[{slot}]",
            *(f"{model.clip.tokenizer.word(t)!r} {d:.3f}" for t, d in zip(tokens, near, strict=True)),
            sep="  ",
        )
