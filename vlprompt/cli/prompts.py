"""Commands about prompts: files of learned ones, and hand-written ones."""

import argparse
from pathlib import Path

from vlprompt.cli.arguments import (
    BACKBONE,
    CLASSES,
    NAMES,
    PAIRS,
    PLUGIN,
    ROOT,
    arg,
    class_names,
    command,
    flag,
    positive,
)
from vlprompt.errors import UserError, some

FILE = arg("-o", "--output", type=Path, required=True, metavar="FILE")
FORCE = flag("--force", "replace FILE if it exists")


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
    from vlprompt import config, files
    from vlprompt.interop.importing import convert

    files.refuse_to_replace(args.output, args.force)
    flags = {"TRAINER.NAME": args.trainer, "MODEL.BACKBONE.NAME": args.backbone}
    settings = {**{key: value for key, value in flags.items() if value}, **config.pairs(args.pairs)}
    prompts = convert(
        args.checkpoint, args.load_epoch, list(class_names(args.classes) or ()), args.trained_on, settings
    )
    prompts.save(args.output)
    print(f"Tokens: {prompts.layout}")
    print(f"Wrote {args.output}: {prompts.method} on {prompts.backbone}, {len(prompts.labels):,} classes")


@command("export", arg("prompts", help="a prompt file, or a run's folder"), FILE, CLASSES, NAMES, FORCE, PLUGIN)
def export(args: argparse.Namespace) -> None:
    """Write class weights for stock open_clip (.safetensors), or the whole classifier (.onnx)."""
    from vlprompt import files
    from vlprompt.experiments.predictor import load
    from vlprompt.interop.export import export

    files.refuse_to_replace(args.output, args.force and args.output.resolve() != Path(args.prompts).resolve())
    export(load(args.prompts, class_names(args.classes, args.names), device="cpu"), args.output)
    print(f"Wrote {args.output}")


@command(
    "inspect", arg("prompts", help="a prompt file, or a run's folder"), arg("--words", type=positive, default=5), PLUGIN
)
def inspect(args: argparse.Namespace) -> None:
    """Show what a prompt file holds, and the words nearest to its text prompts."""
    import torch
    from tabulate import tabulate

    from vlprompt.engine.prompt_file import load_prompts
    from vlprompt.experiments.predictor import trainer_for

    prompts = load_prompts(args.prompts)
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
    model = trainer_for(prompts, device="cpu").model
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


@command(
    "templates",
    arg("--dataset", required=True),
    arg("--from", dest="candidates", default="clip80", metavar="SET", help="a named set or a file (default: clip80)"),
    arg("--split", choices=("val", "train"), default="val"),
    arg("--shots", type=int, default=16),
    arg("--seed", type=int, default=1),
    arg("--most", type=positive, default=10, help="templates to choose (default: 10)"),
    arg("-o", "--output", type=Path, metavar="FILE", help="where to write those chosen, for TEMPLATES_FILE"),
    FORCE,
    BACKBONE,
    ROOT,
    PLUGIN,
    PAIRS,
)
def templates(args: argparse.Namespace) -> None:
    """Rank templates and choose an ensemble, on training or validation images."""
    import statistics

    from tabulate import tabulate

    from vlprompt import config, files
    from vlprompt.data.sentences import chosen_templates, template_settings
    from vlprompt.engine.settings import resolve
    from vlprompt.engine.trainer import build_trainer
    from vlprompt.experiments.selection import select_templates

    if args.output:
        files.refuse_to_replace(args.output, args.force)
    settings = {
        "TRAINER": {"NAME": "ZeroshotCLIP", "ZEROSHOTCLIP": template_settings(args.candidates)},
        "DATASET": {"NAME": args.dataset, "ROOT": args.root, "NUM_SHOTS": args.shots},
        "MODEL.BACKBONE.NAME": args.backbone or "ViT-B/16",
        "SEED": args.seed,
    }
    trainer = build_trainer(resolve([(settings, ""), (config.pairs(args.pairs), "")]))
    alone, chosen = select_templates(
        trainer, chosen_templates(trainer.classes, trainer.settings), args.split, args.most
    )
    for table, title in ((alone, "alone"), (chosen, "chosen, with those above")):
        print(
            tabulate([(f"{v:.2f}", k) for k, v in table.items()], [args.split, title], disable_numparse=True),
            end="\n\n",
        )
    spread = list(alone.values())
    mean, deviation = statistics.mean(spread), statistics.pstdev(spread)
    print(f"Alone: {min(spread):.2f} to {max(spread):.2f}, mean {mean:.2f}, standard deviation {deviation:.2f}")
    if args.output:
        files.write(args.output, "".join(f"{template}\n" for template in chosen))


@command(
    "describe",
    CLASSES,
    arg("--dataset", help="take the classes from this dataset"),
    FILE,
    arg("--url", required=True, help="of an OpenAI-compatible API, ending in /v1; a key goes in VLPROMPT_API_KEY"),
    arg("--model", required=True),
    arg("--kind", choices=("attributes", "sentences"), default="attributes"),
    arg("--count", type=positive, default=8),
    ROOT,
    PLUGIN,
)
def describe(args: argparse.Namespace) -> None:
    """Ask a language model to describe classes. Run it again to go on where it stopped."""
    from vlprompt import config
    from vlprompt.experiments.describing import describe

    if bool(args.classes) == bool(args.dataset):
        raise UserError("Pass either --classes or --dataset.")
    names = list(class_names(args.classes) or ())
    if args.dataset:
        from vlprompt.engine.settings import dataset_settings
        from vlprompt.registry import DATASET_REGISTRY

        own = {**config.TRAINING, **config.RUNNING, **dataset_settings(args.dataset), "DATASET.ROOT": args.root}
        names = DATASET_REGISTRY.get(own["DATASET.NAME"])(config.to_node({**own, "DATASET.NUM_SHOTS": 1})).classnames
    asked = describe(names, args.output, args.url, args.model, args.kind, args.count)
    print(f"{args.output} describes all {len(set(names)):,} classes; {asked:,} are new, and written by {args.model}.")
