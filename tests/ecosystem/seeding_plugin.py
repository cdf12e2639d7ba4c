"""A plugin of pytest that seeds each test of a library. Their tests draw inputs without a seed."""

import torch


def pytest_runtest_setup():
    torch.manual_seed(0)
