"""A pytest plugin for `make test-gpu`. It requires a GPU, and prints each failure as soon as it happens."""

import pytest
import torch


def pytest_configure(config):
    if not torch.cuda.is_available():
        raise pytest.UsageError(f"torch {torch.__version__} finds no GPU, so these tests would check nothing")
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(FailurePrinter(config))


def pytest_report_header():
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"


class FailurePrinter:
    """Prints tracebacks at once, because pytest keeps them for a summary that a killed run never reaches."""

    def __init__(self, config):
        self._config = config

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logreport(self, report):
        if report.failed:
            terminal = self._config.pluginmanager.get_plugin("terminalreporter")
            terminal.write_sep("!", f"FAILED {report.nodeid}")
            terminal.write_line(report.longreprtext)
            terminal.write_line(report.capstderr)
            terminal.flush()

    pytest_collectreport = pytest_runtest_logreport
