from benchfleet.trial.mailbox import StepMailbox, StepResult


def provisioned(mailbox):
    return not mailbox.follow("provision", 0, print, lambda: True).is_lost


def test_a_result_from_an_earlier_allocation_on_the_same_node_does_not_count(tmp_path):
    first, second = (StepMailbox(tmp_path, "trial", holder) for holder in ("first", "second"))
    first.start("provision", "{}", "", ["true"], {"PATH": "/usr/bin:/bin"})
    first.put_result("provision", StepResult())
    assert provisioned(first) and not provisioned(second)
