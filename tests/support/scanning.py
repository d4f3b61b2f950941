import ffscan


async def pages_of(deployment, between=lambda number, page: None, **options):
    """All pages of a parallel scan. `between` is called after each that has keys."""
    pages = []
    async with ffscan.connect(deployment.url) as client, ffscan.scan(client, **options) as scan:
        async for page in scan:
            pages.append(page)
            if page.keys:
                between(sum(bool(each.keys) for each in pages), page)
    return pages


async def steps_of(
    deployment, between=lambda number, page: None, *, match=None, type=None, **options
):
    """The same one step at a time, with the state going through its token at every step."""
    pages, state = [], ffscan.ScanState.start(match=match, type=type)
    async with ffscan.connect(deployment.url) as client:
        while not state.finished:
            pages.append(page := await ffscan.scan_step(client, state, **options))
            state = ffscan.ScanState.from_token(page.state.to_token())
            if page.keys:
                between(sum(bool(each.keys) for each in pages), page)
    return pages


def keys_in(pages):
    return [key for page in pages for key in page.keys]
