"""What each open page asks for once a second."""

from loadstone.ui.status import Status
from tests.support.soft_prompts import npy_bytes


def test_a_soft_prompt_that_comes_and_goes_between_two_scans_still_changes_the_revision(shared):
    status = Status(shared)
    before = status.report("chat")["revision"]
    shared.soft_prompts.add_files({"brief.npy": npy_bytes([[1.0] * 64])})  # a page may list it now, for another reason
    shared.soft_prompts.remove("brief")
    assert status.report("chat")["revision"] != before
