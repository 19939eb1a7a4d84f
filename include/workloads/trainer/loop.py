"""Warm-up, epochs and evaluation: the same loop, and so the same clock, for every framework."""

import math
import time
from contextlib import closing
from typing import Any

from trainer.catalogue import THROUGHPUT_UNITS
from trainer.data.examples import Data
from trainer.data.loading import load
from trainer.engine import Engine
from trainer.errors import DivergedError
from trainer.feed import Feed
from trainer.options import Options
from trainer.report import Reporter
from trainer.schedule import Schedule

REPORT_INTERVAL_S = 1.0


def run(options: Options, engine: Engine) -> None:
    """Trains or runs the model that the options name, and reports as it goes."""
    report = Reporter(engine.rank == 0, options.mlperf_log)
    unit = THROUGHPUT_UNITS[options.spec.family]
    report.line(phase="setup", framework_version=engine.version, throughput_unit=unit)
    if options.decoder and options.training:
        step_tokens = options.global_batch_size * options.decoder.length
        flops_per_step = step_tokens * options.decoder.training_flops_per_token
        report.line(flops_per_step=flops_per_step, compute_precision=options.precision)
    report.mlperf("init_start")
    data = load(options)
    schedule = Schedule(options, len(data.train))
    log_settings(report, options, data)
    engine.build(data)
    with closing(Feed(options, data, engine)) as feed:
        loop = Loop(options, engine, feed, schedule, report)
        loop.warm_up()
        report.mlperf("init_stop")
        report.mlperf("run_start")
        if options.target_accuracy is not None:
            report.line(clock="start")
        reached_target = any(loop.run_epoch(epoch) for epoch in range(1, options.epochs + 1))
        if options.target_accuracy is not None:
            report.line(clock="stop", converged=reached_target)
        report.mlperf("run_stop", status="success" if reached_target else "aborted")
        report.line(phase="teardown")
    if options.save_weights and engine.rank == 0:
        engine.save_weights(options.save_weights)


def log_settings(report: Reporter, options: Options, data: Data) -> None:
    """Writes the run's settings to its MLPerf log."""
    # The prefix keeps these runs from being scored with MLPerf's own benchmark of the same name.
    data_suffix = "-generated" if options.data == "generated" else ""
    report.mlperf("submission_benchmark", f"builtin-{options.model}{data_suffix}")
    report.mlperf("seed", options.seed)
    report.mlperf("global_batch_size", options.global_batch_size)
    report.mlperf("opt_name", options.optimizer)
    report.mlperf("opt_base_learning_rate", options.learning_rate)
    report.mlperf("opt_weight_decay", options.weight_decay)
    report.mlperf("train_samples", len(data.train))
    report.mlperf("eval_samples", len(data.held_out))


class Loop:
    """One run's warm-up, epochs and evaluations."""

    def __init__(
        self, options: Options, engine: Engine, feed: Feed, schedule: Schedule, report: Reporter
    ) -> None:
        self._options, self._engine, self._feed = options, engine, feed
        self._schedule, self._report = schedule, report
        self._steps_per_report = 1
        self._epoch_loss_sum, self._epoch_loss_steps = 0.0, 0
        self._has_overflowed = False

    def warm_up(self) -> None:
        """Compile and tune on one batch, then undo the learning: it would shorten the time to a target."""
        if self._options.warmup_steps:
            self._report.line(phase="warmup")
            [(batch, _)] = self._feed.training(range(1, 2))
            with self._engine.rolled_back():
                for _ in range(self._options.warmup_steps):
                    self._step(batch, 1)
                self._engine.synchronise()
            if self._options.evaluates:
                self._engine.predict(self._engine.place(self._feed.first_held_out()))
        self._engine.gather(self._engine.synchronise())

    def run_epoch(self, epoch: int) -> bool:
        """Returns whether the target was reached."""
        self._epoch_loss_sum, self._epoch_loss_steps = 0.0, 0
        self._report.mlperf("epoch_start", epoch_num=epoch)
        target, reached_target = self._options.target_accuracy, False
        for steps in self._schedule.stretches(epoch):
            self._report.line(phase=self._options.mode, epoch=epoch)
            self._run_steps(steps)
            if steps[-1] in self._schedule.evaluations:
                accuracy = self._evaluate(epoch, steps[-1])
                if reached_target := target is not None and accuracy >= target:
                    break
        self._report.mlperf("epoch_stop", epoch_num=epoch)
        return reached_target

    def _step(self, batch: Any, step: int) -> None:
        if self._options.training:
            self._engine.train_step(batch, self._schedule.learning_rate(step))
        else:
            self._engine.inference_step(batch)

    def _run_steps(self, steps: range) -> None:
        # Reports are paced in steps, because the host's clock runs ahead of a device's queue.
        samples = queued_steps = 0
        since_s = time.monotonic()
        for step, (batch, batch_samples) in zip(steps, self._feed.training(steps), strict=True):
            self._step(batch, step)
            samples += batch_samples
            queued_steps += 1
            if queued_steps >= self._steps_per_report or step == steps[-1]:
                self._report_progress(step, samples, queued_steps, since_s)
                samples = queued_steps = 0
                since_s = time.monotonic()

    def _report_progress(self, step: int, samples: int, queued_steps: int, since_s: float) -> None:
        loss_sum = self._engine.synchronise()
        shares = self._engine.gather((samples, loss_sum, time.monotonic() - since_s))
        all_samples, loss_sums, elapsed_s = zip(*shares, strict=True)
        self._steps_per_report = round(queued_steps * REPORT_INTERVAL_S / max(elapsed_s))
        done = {"step": step, "samples": sum(all_samples)}
        if THROUGHPUT_UNITS[self._options.spec.family] == "tokens/s":
            done["tokens"] = done["samples"]
        if not self._options.training:
            self._report.line(**done)
            return
        loss_sum = sum(loss_sums) / len(shares)
        # Loss scaling skips a step that overflows in fp16, and training goes on.
        may_recover = self._options.precision == "fp16" and not self._has_overflowed
        self._has_overflowed = not math.isfinite(loss_sum)
        if not self._has_overflowed:
            self._epoch_loss_sum += loss_sum
            self._epoch_loss_steps += queued_steps
        elif not may_recover:
            raise DivergedError(f"the loss is {loss_sum} by step {step}: lower --learning-rate")
        loss = str(loss_sum) if self._has_overflowed else self._epoch_loss_sum / self._epoch_loss_steps
        self._report.line(**done, loss=loss, step_time_s=max(elapsed_s) / queued_steps)

    def _evaluate(self, epoch: int, step: int) -> float:
        self._report.line(phase="evaluation", epoch=epoch)
        self._report.mlperf("eval_start", epoch_num=epoch)
        metric = self._feed.data.metric
        records = []
        for batch, examples in self._feed.held_out():
            records += metric.judge(batch, self._engine.predict(self._engine.place(batch)))[:examples]
        scores = metric.summarise([record for share in self._engine.gather(records) for record in share])
        if not all(map(math.isfinite, scores.values())):
            raise DivergedError(f"the model's outputs are not finite at step {step}: lower --learning-rate")
        self._report.line(step=step, **scores)
        self._report.mlperf("eval_accuracy", scores["accuracy"], epoch_num=epoch, step_num=step)
        self._report.mlperf("eval_stop", epoch_num=epoch)
        return scores["accuracy"]
