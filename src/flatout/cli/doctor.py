"""`flatout doctor`."""

import typer


def doctor() -> None:
    """Show what will run on this machine, check each family of kernels, and say what to mend."""
    from flatout.bench import terminal
    from flatout.bench.diagnosis import diagnose

    findings = diagnose()
    terminal.print_table(["Check", "Finding"], [[each.subject, each.text] for each in findings])
    for advice in dict.fromkeys(each.advice for each in findings if each.advice):
        terminal.print_line(f"- {advice}", "yellow")
    if any(each.broken for each in findings):
        raise typer.Exit(1)
