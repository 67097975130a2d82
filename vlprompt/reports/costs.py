"""What each method's training cost."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from vlprompt.reports.collect import Score
from vlprompt.reports.rows import Row, labels, row_of, shared_note
from vlprompt.reports.table import Table


def costs(scores: Sequence[Score]) -> list[Table]:
    """Means over seeds, for each protocol and dataset. Runs on other hardware, or helped by a cache, stand apart."""
    trained = {score.folder: score for score in scores if score.results.get("train_seconds")}.values()
    places: dict[tuple[str, str], dict[Row, list[Score]]] = defaultdict(lambda: defaultdict(list))
    for score in trained:
        places[score.protocol, score.dataset][row_of(score)._replace(shots=score.shots)].append(score)
    tables = []
    for (protocol, dataset), groups in sorted(places.items()):
        columns = ["Parameters", "Training s", "Images/s", "Peak GB", "Runs", "Device"]
        table = Table("cost", f"Cost of {protocol} on {dataset}", dataset, "", columns, {}, shared_note(groups))
        names = labels(groups)
        for row, own in sorted(groups.items()):
            alike = defaultdict(list)
            for run in (score.results for score in own):
                hardware = run["hardware"]
                device = f"{hardware['threads']} CPU threads" if hardware["device"] == "cpu" else hardware["device"]
                alike[
                    bool(run["cached_features"]), device + f" x {hardware['processes']}" * (hardware["processes"] > 1)
                ].append(run)
            for (cached, device), runs in alike.items():
                label = names[row] + " [cached]" * cached + f" on {device}" * (len({d for _, d in alike}) > 1)
                table.rows[label] = [
                    f"{runs[0]['learned_parameters']:,}",
                    f"{fmean(run['train_seconds'] for run in runs):.1f}",
                    f"{fmean(run['train_views'] / run['train_seconds'] for run in runs):.1f}",
                    f"{max(run['peak_memory'] for run in runs) / 1e9:.2f}",
                    str(len(runs)),
                    device,
                ]
        if any("[cached]" in label for label in table.rows):
            table.notes.append("[cached]: frozen features came from the cache, so the time is not comparable.")
        tables.append(table)
    return tables
