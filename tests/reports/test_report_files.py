"""What the report's files show, and what writing them leaves alone."""

from nights import store_night


def test_a_report_deletes_its_own_stale_files_and_no_others(project):
    first, second = (store_night(project.folder / "results", day) for day in range(2))
    users = ["loss_plot.py", "cuda/loss_plot.png", "cuda/repros/bug.py", "cuda/a/ops/add.html"]
    stale = ["error_plot.csv", "cuda/history_2_steps.csv", "cuda/device_2/error_plot.png"]
    stale += [f"cuda/repros/{first.id}-prod-1.py", "cuda/ops/prod-1a2b3c.html"]
    paths = {name: project.folder / name for name in users + stale}
    for path in paths.values():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("old")
    project.json("report", "--out", ".")
    project.json("compare", "--baseline", first.id, "--target", second.id, "--out", ".")
    assert [
        name for name, path in paths.items() if path.exists() and path.read_text() == "old"
    ] == users
