"""The commands that take MODEL. Each imports what it needs when it runs, which keeps `--help` quick."""

from autoshard_cli.cli.flags import Planning, with_planning


@with_planning
def plan(flags: Planning) -> None:
    """Find the best plan and print it.

    \b
    Examples:
      autoshard plan graph.yaml --devices 8
      autoshard plan config.json --devices 512 --dim batch=512 --dim seq=8192
      autoshard plan model.pt2 --devices 64 --recipe dp=8,tp=8 -o plan.json
      autoshard plan graph.yaml --devices 8,16,32,64    # a scaling table
    """
    from autoshard_cli.cli.startup import search, start
    from autoshard_cli.report.plan_tables import plan_report

    job, destination = start(flags, output_from_file=True)
    found = search(job)
    destination.show(found, lambda: plan_report(found))
