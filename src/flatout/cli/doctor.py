"""`flatout doctor`."""

import typer

app = typer.Typer()


@app.command()
def doctor() -> None:
    """Show what will run on this machine, check each family of kernels, and say what to mend."""
    from flatout.bench.doctor import diagnose
    from flatout.bench.report import terminal

    findings = diagnose()
    terminal.print_table(["Check", "Finding"], [[each.subject, each.text] for each in findings])
    for advice in dict.fromkeys(each.advice for each in findings if each.advice):
        terminal.print_line(f"- {advice}", "yellow")
    if any(each.broken for each in findings):
        raise typer.Exit(1)
