"""The flags that people bring along from other tools, and what ffscan calls them."""

import click

_GUESSES = {
    "--match": "--pattern --glob --prefix --filter --regex --include --key --keys -m -p",
    "--exclude": "--except --ignore --skip --not --keep --invert-match -x",
    "--keys-from": "--keys --file --from-file --keys-file --files-from --input --list --stdin",
    "--yes": "--force --confirm --execute --apply -y -f",
    "--max": "--limit",
    "--idle-for": "--older-than --unused-for",
    "--larger-than": "--min-size --bigger-than --bigkeys",
    "--format": "--json --output -0",
    "--checkpoint": "--resume",
}


def with_suggestions(error: click.NoSuchOption) -> click.NoSuchOption:
    """The error, naming the command's flags that mean the same. Click goes by spelling alone."""
    known = {flag for each in error.ctx.command.params for flag in each.opts} if error.ctx else ()
    meant = [flag for flag, guesses in _GUESSES.items() if error.option_name in guesses.split()]
    if flags := " or ".join(flag for flag in meant if flag in known):
        message = f"No such option: {error.option_name}. Did you mean {flags}?"
        return click.NoSuchOption(error.option_name, message, ctx=error.ctx)
    return error
