"""Dassl's interface of a trainer, and the plugin for a real Dassl, which is not a dependency."""

from typing import Any

from yacs.config import CfgNode

from vlprompt.data.base import DatasetBase, Datum, Splits
from vlprompt.errors import UserError, some
from vlprompt.interop.checkpoints import read_prompts
from vlprompt.registry import DATASET_REGISTRY, TRAINER_REGISTRY
from vlprompt.runs.protocols import protocol_named
from vlprompt.runs.run import Run
from vlprompt.settings import recipes, resolution, schema

# Left at Dassl's defaults, which are for ImageNet classifiers, these come from the backbone.
FROM_BACKBONE = ("INPUT.SIZE", "INPUT.INTERPOLATION", "INPUT.PIXEL_MEAN", "INPUT.PIXEL_STD", "MODEL.BACKBONE.NAME")


class DasslTrainer:
    """A run behind the three methods that Dassl's users call."""

    def __init__(self, cfg: CfgNode) -> None:
        """A protocol's own settings apply where `cfg` has the general defaults."""
        given, general = dict(schema.flatten(cfg)), resolution.defaults()
        dataset = cfg.DATASET.NAME and DATASET_REGISTRY.get(cfg.DATASET.NAME).key
        start = protocol_named(cfg.PROTOCOL).defaults(dataset)
        self.cfg = resolution.changed(cfg, {key: value for key, value in start.items() if given[key] == general[key]})
        self.run = Run(self.cfg)

    def train(self) -> dict[str, Any]:
        """Trains or resumes in OUTPUT_DIR, scores, and returns the results."""
        return self.run.train_and_score()

    def load_model(self, directory: str, epoch: int | None = None) -> None:
        if directory:
            self.run = Run(self.cfg, loaded=read_prompts(directory, epoch))

    def test(self) -> float:
        """The accuracy of the prompts that were trained or loaded."""
        return next(iter(self.run.score()["metrics"].values()))


def build_trainer(cfg: CfgNode) -> DasslTrainer:
    return DasslTrainer(cfg)


def register(cfg: CfgNode | None = None) -> CfgNode:
    """
    Adds our settings to Dassl's `cfg` (by default a new one) and returns it. Our trainers and datasets go into
    Dassl's registries, and its datasets into ours. A name that a registry has already is left as it is.
    """
    try:
        from dassl.config import get_cfg_default
        from dassl.data.datasets import DATASET_REGISTRY as their_datasets
        from dassl.engine import TRAINER_REGISTRY as their_trainers
    except ImportError as error:
        raise UserError(f"Dassl does not import ({error}). docs/dassl.md says how to install it.") from None
    cfg = get_cfg_default() if cfg is None else cfg
    _extend(cfg, schema.to_node(resolution.defaults()))
    for dataset in DATASET_REGISTRY:
        if dataset.__name__ not in their_datasets.registered_names():
            their_datasets.register(dataset)
    _adopt_datasets(cfg)
    for trainer in TRAINER_REGISTRY:
        if trainer.__name__ not in their_trainers.registered_names():
            their_trainers.register(_builder(trainer.__name__))
    return cfg


def _extend(theirs: CfgNode, ours: CfgNode) -> None:
    for key, value in ours.items():
        if key not in theirs:
            theirs[key] = value
        elif isinstance(value, CfgNode):
            _extend(theirs[key], value)


def _builder(name: str) -> Any:
    def build(cfg: CfgNode) -> DasslTrainer:
        _adopt_datasets(cfg)
        return DasslTrainer(_translated(cfg))

    build.__name__ = name
    return build


def _translated(cfg: CfgNode) -> CfgNode:
    from dassl.config import get_cfg_default

    given, stock, ours = dict(schema.flatten(cfg)), dict(schema.flatten(get_cfg_default())), resolution.defaults()
    untouched = {key for key in stock if given[key] == stock[key]}
    foreign = [
        key for key in stock if key.startswith(("OPTIM.", "INPUT.")) and key not in ours and key not in untouched
    ]
    if foreign:
        raise UserError(f"vlprompt's trainers have no {some(foreign)}. Leave those at Dassl's defaults.")
    known = {
        key: value for key, value in given.items() if key in ours and not (key in FROM_BACKBONE and key in untouched)
    }
    if known["OPTIM.LR_SCHEDULER"] == "single_step":  # with no step size, which was checked, it never steps
        known["OPTIM.LR_SCHEDULER"] = "constant"
    # Its config has a section for every trainer, in which only what the user has changed means anything.
    known = {key: value for key, value in known.items() if not key.startswith("TRAINER.") or value != ours[key]}
    return recipes.checked(recipes.apply([recipes.Recipe(known, "Dassl's config")], {}))


def _adopt_datasets(cfg: CfgNode) -> None:
    from dassl.data.datasets import DATASET_REGISTRY as theirs

    for name in theirs.registered_names():
        if name not in DATASET_REGISTRY or issubclass(DATASET_REGISTRY.get(name), _Adopted):
            members = {"original": theirs.get(name), "their_cfg": cfg, "__module__": __name__}
            DATASET_REGISTRY.register()(type(name, (_Adopted,), members))


class _Adopted(DatasetBase):
    """A Dassl dataset is asked for all its images, and sampled and cut here like any other."""

    original: Any
    their_cfg: CfgNode
    photos = False

    def read(self) -> Splits:
        whole = {"DATASET.NUM_SHOTS": -1, "DATASET.SUBSAMPLE_CLASSES": "all"}
        cfg = resolution.changed(
            self.their_cfg, {"DATASET.ROOT": self.cfg.DATASET.ROOT, "SEED": self.cfg.SEED, **whole}
        )
        dataset = self.original(cfg)
        return Splits(
            *(
                [Datum(item.impath, item.label, item.domain, item.classname) for item in items or []]
                for items in (dataset.train_x, dataset.val, dataset.test)
            )
        )
