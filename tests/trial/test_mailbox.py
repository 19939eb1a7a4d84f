from pathlib import Path

from benchfleet.trial.mailbox import StepMailbox, StepResult


def provisioned(mailbox):
    return not mailbox.follow("provision", 0, print, lambda: True).is_lost


def test_a_result_from_an_earlier_allocation_on_the_same_node_does_not_count(tmp_path):
    first, second = (StepMailbox(tmp_path, "trial", holder) for holder in ("first", "second"))
    first.start("provision", "{}", "", ["true"], {"PATH": "/usr/bin:/bin"})
    first.put_result("provision", StepResult())
    assert provisioned(first) and not provisioned(second)


def test_a_request_and_a_result_that_are_written_at_once_stay_apart(tmp_path, monkeypatch):
    mailbox, replace = StepMailbox(tmp_path, "trial"), Path.replace
    mailbox.folder.mkdir(parents=True)

    def ask_first(partial, path):
        monkeypatch.undo()
        mailbox._ask("restore", "the spec")
        replace(partial, path)

    monkeypatch.setattr(Path, "replace", ask_first)
    mailbox.put_result("restore", StepResult(ends_trial=True))
    assert mailbox.result("restore").ends_trial and mailbox.file("restore", "asked").read_text() == "the spec"
