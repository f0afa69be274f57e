"""The figures as a Markdown table and a chart."""


def table(figures):
    lines = [
        "| Work | Beside | Median | Quartiles | Target | Ours / theirs |",
        "|---|---|---|---|---|---|",
    ]
    for figure in figures:
        unit = figure.unit if figure.unit == "x" else f" {figure.unit}"
        spread = "{:.3g} to {:.3g}".format(*figure.spread) if len(figure.values) > 1 else ""
        target = (
            ""
            if figure.target is None
            else f"{figure.target:g}{unit}" + ("" if figure.met else " **missed**")
        )
        cells = (
            figure.work,
            figure.beside,
            f"{figure.median:.3g}{unit}",
            spread,
            target,
            figure.detail,
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines) + "\n"


def chart(figures, path):
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    # Growth with size is on another scale, and would flatten the rest.
    shown = [f for f in reversed(figures) if f.unit == "x" and (f.target or 0) < 10]
    if not shown:
        return
    picture, axes = pyplot.subplots(figsize=(9, 1 + 0.24 * len(shown)))
    for row, figure in enumerate(shown):
        axes.barh(row, figure.median, color="#4878a8" if figure.met else "#c8553d")
        axes.plot(figure.spread, [row, row], color="black", linewidth=1)
        if figure.target is not None:
            axes.plot(figure.target, row, "|", color="black", markersize=11, markeredgewidth=2)
    axes.set_yticks(
        range(len(shown)), [f"{figure.work} / {figure.beside}" for figure in shown], fontsize=8
    )
    axes.axvline(1, color="grey", linewidth=0.6)
    axes.margins(y=0.01)
    axes.set_xlabel(
        "anyshard's time over the other's. Line: quartiles. Tick: target. Red: missed.", fontsize=8
    )
    picture.tight_layout()
    picture.savefig(path, dpi=100)
