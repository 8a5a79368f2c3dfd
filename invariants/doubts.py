"""buffer_only remembers which pages are stored. A read that does not get to its end makes it doubt them."""

from collections.abc import Iterator

from radixspec.models.state import Prefix

from .activities import Abort, PrefetchProgress, StagePrefetch, StorageFailure
from .history import Step
from .positions import leads_to


class Reads:
    def __init__(self) -> None:
        self.first_pages: dict[str, Prefix] = {}  # by request, of the reads under way

    def broken_off(self, step: Step) -> Iterator[Prefix]:
        """The first page of each."""
        for call in step.calls:
            match call:
                case StagePrefetch():
                    end = call.found[0] + step.serving.tree.page
                    self.first_pages[call.request] = step.history.keys[call.request].cut(end)
                case Abort() | PrefetchProgress(done=True, was_fetching=True) if call.request in self.first_pages:
                    yield self.first_pages.pop(call.request)
                case StorageFailure(access="read"):
                    failed = step.page_of(call.stamps)
                    yield from (page for page in self.first_pages.values() if share_a_path(failed, page))
        if "prefetches" not in step.after.pending:
            self.first_pages.clear()


def share_a_path(page: Prefix | None, key: Prefix) -> bool:
    """A page's fate is that of the rest of its node's write, and of the writes below. None: any page."""
    return page is None or leads_to(page, key) or leads_to(key, page)
