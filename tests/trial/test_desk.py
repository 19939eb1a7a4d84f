from benchfleet.trial.mailbox import StepMailbox, StepResult


def provisioned(desk):
    return not desk.follow("provision", 0, print, lambda _: True).is_lost


def test_an_ending_from_an_earlier_allocation_on_the_same_node_does_not_count(tmp_path):
    first, second = (StepMailbox(tmp_path, "trial", holder) for holder in ("first", "second"))
    first.start("provision", "{}", "", ["true"], {"PATH": "/usr/bin:/bin"})
    first.end("provision", StepResult())
    assert provisioned(first) and not provisioned(second)
