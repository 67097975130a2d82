"""The command that stands in for CoOp's train.py."""

import argparse

from vlprompt.cli.arguments import BACKBONE, PAIRS, PLUGIN, arg, command, flag
from vlprompt.cli.grids import POLICIES, policy_of
from vlprompt.errors import UserError


@command(
    "train",
    arg("--root", default=""),
    arg("--output-dir", default=""),
    arg("--resume", default="", help="another folder to take the checkpoint from; a run always resumes its own"),
    arg("--seed", type=int),
    arg("--config-file", default=""),
    arg("--dataset-config-file", default=""),
    arg("--trainer", default=""),
    BACKBONE,
    arg("--transforms", nargs="+"),
    flag("--eval-only", "score the prompts in --model-dir"),
    arg("--model-dir", default="", help="a run's folder or a prompt file, ours or the originals'"),
    arg("--load-epoch", type=int),
    flag("--no-train", "check the settings, the data and the model, and stop"),
    *POLICIES,
    PLUGIN,
    PAIRS,
)
def train(args: argparse.Namespace) -> None:
    """One step, with the flags of CoOp's train.py."""
    from vlprompt.interop.checkpoints import read_prompts
    from vlprompt.runs.run import Run
    from vlprompt.settings import recipes, schema

    flags = {
        "DATASET.ROOT": args.root,
        "OUTPUT_DIR": args.output_dir,
        "RESUME": args.resume,
        "SEED": args.seed,
        "TRAINER.NAME": args.trainer,
        "MODEL.BACKBONE.NAME": args.backbone,
        "INPUT.TRANSFORMS": args.transforms,
    }
    changes = {**{key: value for key, value in flags.items() if value not in ("", None)}, **schema.pairs(args.pairs)}
    cfg = recipes.from_files(args.dataset_config_file, args.config_file, changes)
    if args.eval_only:
        Run(cfg, loaded=read_prompts(args.model_dir, args.load_epoch) if args.model_dir else None).score(
            accept=args.accept
        )
    elif args.model_dir or args.load_epoch is not None:
        raise UserError(
            "--model-dir and --load-epoch go with --eval-only. MODEL.INIT_WEIGHTS trains from saved prompts."
        )
    elif args.no_train:
        print(f"{cfg.TRAINER.NAME} is ready to train on {len(Run(cfg).model.classes):,} classes.")
    else:
        Run(cfg).train_and_score(policy_of(args))
