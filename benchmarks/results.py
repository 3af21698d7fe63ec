"""The rounds of a benchmark as a table and a chart."""

from statistics import median

from benchmarks.subjects import SUBJECTS

SIZES = {"200": "200 B", "10000": "10 kB", "1000000": "1 MB"}
COLUMNS = "Per second", "Of bare pika", "p50, ms", "p99, ms", "CPU, µs", "Memory, MB"


def title(load):
    callers, size = load.split("x")
    return f"{int(callers):,} at once, {SIZES.get(size, size + ' B')}"


def number(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(rounds, name):
    values = [each[name] for each in rounds]
    return f"{number(median(values))} ±{(max(values) - min(values)) / 2 / median(values):.0%}"


def rate(rounds):
    return median(each["rate"] for each in rounds) if rounds else 0


def label(work, subject):
    return subject + ("†" if work == "calls" and SUBJECTS[subject].less_safe else "")


def colour(subject):
    return "#2f74d0" if "moorline" in subject else "#556" if "bare" in subject else "#aab"


def table(found):
    lines = []
    for work, loads in found.items():
        lines += ["", f"| {work.capitalize()} | {' | '.join(COLUMNS)} |", "|---" * 7 + "|"]
        for load, subjects in loads.items():
            lines.append(f"| **{title(load)}** |" + " |" * 6)
            bare = rate(subjects.get("bare pika"))
            for subject, rounds in subjects.items():
                cells = ["did not finish"] + [""] * 5
                if rounds:
                    cells = [
                        spread(rounds, name) for name in ("rate", "p50", "p99", "cpu", "memory")
                    ]
                    cells.insert(1, f"{rate(rounds) / bare:.0%}" if bare else "")
                if 0 < len(rounds) < max(map(len, subjects.values())):
                    cells[0] += f", {len(rounds)} rounds finished"
                lines.append(f"| {label(work, subject)} | {' | '.join(cells)} |")
    notes = " ".join(
        f"{name} {each.less_safe}." for name, each in SUBJECTS.items() if each.less_safe
    )
    return "\n".join(lines[1:]) + f"\n\n† Less safe. {notes}\n"


def ranked(loads):
    """Every subject, fastest first at the first of the loads at which most were measured."""
    fullest = max(loads.values(), key=len)
    everybody = dict.fromkeys(name for subjects in loads.values() for name in subjects)
    return sorted(everybody, key=lambda name: -rate(fullest.get(name)))


def chart(found, path):
    """A panel for each work and load, with a scale of its own. A subject keeps its line."""
    from matplotlib import pyplot, rcParams

    rcParams["svg.fonttype"] = "none"
    columns = max(map(len, found.values()))
    order = {work: ranked(loads) for work, loads in found.items()}
    heights = [0.6 + 0.22 * len(names) for names in order.values()]
    figure, rows = pyplot.subplots(
        len(found),
        columns,
        figsize=(2 + 1.8 * columns, sum(heights)),
        height_ratios=heights,
        layout="constrained",
        squeeze=False,
        sharey="row",
    )
    for row, (work, loads) in zip(rows, found.items(), strict=True):
        names = order[work]
        for axes, (load, subjects) in zip(row, loads.items(), strict=True):
            rates = [rate(rounds) for rounds in subjects.values()]
            places, colours = list(map(names.index, subjects)), list(map(colour, subjects))
            axes.bar_label(
                axes.barh(places, rates, color=colours),
                [number(each) if each else "did not finish" for each in rates],
                padding=2,
                size=8,
            )
            for place in range(0, len(names), 2):
                axes.axhspan(place - 0.5, place + 0.5, color="#f3f3f6", linewidth=0, zorder=0)
            axes.set_title(f"{work.capitalize()} a second\n{title(load)}", size=9, loc="left")
            axes.set_yticks(range(len(names)), [label(work, name) for name in names])
            axes.set(xticks=[], xlim=(0, 1.4 * max(rates) or 1), ylim=(len(names) - 0.5, -0.5))
            axes.tick_params(labelsize=9, length=0)
            axes.spines[:].set_visible(False)
    figure.savefig(path, bbox_inches="tight", metadata={"Date": None, "Creator": None})
