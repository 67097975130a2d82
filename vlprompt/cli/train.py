"""The command that stands in for CoOp's train.py."""

import argparse

from vlprompt.cli.arguments import BACKBONE, PAIRS, PLUGIN, arg, command, flag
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
    flag("--force", "set aside a different run in --output-dir"),
    PLUGIN,
    PAIRS,
)
def train(args: argparse.Namespace) -> None:
    """One step, with the flags of CoOp's train.py."""
    from vlprompt import config
    from vlprompt.engine import recipes
    from vlprompt.engine.run import train_and_score
    from vlprompt.engine.trainer import build_trainer

    flags = {
        "DATASET.ROOT": args.root,
        "OUTPUT_DIR": args.output_dir,
        "RESUME": args.resume,
        "SEED": args.seed,
        "TRAINER.NAME": args.trainer,
        "MODEL.BACKBONE.NAME": args.backbone,
        "INPUT.TRANSFORMS": args.transforms,
    }
    changes = {**{key: value for key, value in flags.items() if value not in ("", None)}, **config.pairs(args.pairs)}
    trainer = build_trainer(recipes.from_files([args.dataset_config_file, args.config_file], changes))
    if args.eval_only:
        trainer.load_model(args.model_dir, args.load_epoch)
        trainer.test()
    elif args.model_dir:
        raise UserError("--model-dir goes with --eval-only. To train from saved prompts, set MODEL.INIT_WEIGHTS.")
    elif args.no_train:
        print(f"{type(trainer).__name__} is ready to train on {len(trainer.model.classes):,} classes.")
    else:
        train_and_score(trainer, force=args.force)
