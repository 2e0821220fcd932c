"""Registered memory behaves as pinned pages, whatever the program does to its mappings."""

import functools

import pytest

from framework.allocators import ALLOCATORS, using_allocator
from framework.confined import FORBIDDEN, Confined

LOSS = "unmapped while it was registered"

# Only a userfaultfd shows what goes past the C library's exported functions.
NEED_USERFAULTFD = ("raw-", "thread-", "own-userfaultfd", "malloc-trim", "stopped-in-mremap")


def cases(names):
    """Runs a test for each case of guest-check, and again confined where that can pass."""
    return pytest.mark.parametrize("case, forbidden", [
        pytest.param(case, forbidden, id=case + suffix) for case in names.split()
        for suffix, forbidden in [("", ()), ("-confined", FORBIDDEN)]
        if not (forbidden and case.startswith(NEED_USERFAULTFD))])


@pytest.fixture(scope="module")
def daemon_without(module_lab):
    return functools.cache(lambda forbidden: Confined(module_lab.host(), *forbidden).daemon())


@pytest.fixture
def run(daemon_without, tree, case, forbidden):
    return lambda *options, launcher=(), **arguments: daemon_without(forbidden).using(*options).run(
        [*launcher, tree.program("guest-check"), case], **arguments)


@cases("""munmap munmap-no-successor mmap-over mremap-over mremap-smaller mremap-munmap shmat-over
          dontneed free realloc-smaller heap-shrinks malloc-trim brk truncate truncate-private
          raw-munmap raw-mmap-over raw-dontneed thread-arena thread-stack hole registered-again
          syscall-munmap two-contexts raw-two-contexts half-shared unmapped-in-child
          own-userfaultfd mremap-rereg-mmap-over guard""")
def test_lost_pages_take_writes_and_refuse_reads(run):
    assert LOSS in run("--explain").stderr


@cases("lost-under-traffic on-demand")
def test_the_next_mapping(run):
    run()


@cases("late-writes")
def test_late_writes_are_explained_once_for_each_region(run):
    assert run("--explain").stderr.count(LOSS) == 2
    strict = run("--strict", check=False)
    assert strict.returncode == 3 and LOSS in strict.stderr


@cases("""mremap mremap-twice mremap-larger mremap-partly-registered mremap-in-place mremap-half
          mremap-two-contexts mremap-under-traffic raw-mremap raw-mremap-partly-registered
          mremap-joined mremap-joined-start realloc realloc-partly-registered
          mremap-among-threads mprotect-read mprotect-none mprotect-under-traffic
          protection-key madv-free failed-calls lost-unused dlsym dontneed-file mremap-joined-file
          stopped-in-verb stopped-in-madvise stopped-in-mremap shared-beside-hole
          shared-memfd shared-closed-memfd shared-anonymous shared-system-v shared-mapped-again""")
def test_a_region_keeps_its_pages(run):
    assert run("--explain", "--strict").output == ""


@pytest.mark.parametrize("allocator", ALLOCATORS)
@cases("neighbors-freed addresses-reused")
def test_a_live_region_is_never_declared_lost(run, allocator):
    preloaded = using_allocator(allocator)
    assert run("--explain", "--strict", env=preloaded).output == ""
    if preloaded:
        # An allocator that the program is linked to comes after the shims.
        launcher = ["sh", "-c", 'LD_PRELOAD="$LD_PRELOAD $0" exec "$@"', preloaded["LD_PRELOAD"]]
        assert run("--explain", "--strict", launcher=launcher).output == ""


@cases("""poll-after-munmap raw-poll-after-munmap poll-after-mprotect poll-after-mremap
          poll-after-dereg poll-after-dereg-hole poll-after-dereg-munmap poll-after-rereg
          never-polled""")
def test_a_small_receive_lands_at_its_poll_or_never(run):
    run()


@cases("lands-on-arrival")
def test_other_receives_need_no_poll(run):
    run()


@cases("word-once-private word-once-shared atomic-once-protected atomic-once-lost")
def test_memory_changes_once(run):
    run()


@cases("empty-region")
def test_a_region_may_be_empty(run):
    run()


@cases("many-mappings own-userfaultfd-beside")
def test_watching_takes_nothing_from_the_program(run):
    run()


@cases("register-among-mappings deregister-among-cqs unmap-among-regions")
def test_idle_things_cost_nothing(run):
    run()


@pytest.mark.parametrize("forbidden", [("procmap-query",)], ids=["old-kernel"])
@pytest.mark.parametrize("case", """raw-munmap raw-mremap-partly-registered mremap-joined-start
    mremap-joined-file half-shared shared-memfd shared-system-v truncate-private""".split())
def test_mappings_are_found_in_the_text_too(run):
    run()
