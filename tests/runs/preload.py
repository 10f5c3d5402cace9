"""What the fork server does once, so that no rank has to. It must start no thread."""

import gc

import numpy.ma  # noqa: F401
import pytest  # noqa: F401

import arcring.training.job  # noqa: F401
from arcring.config.request import Request

Request.parse([])  # The parser reads the settings' source for their help, and keeps that.
gc.freeze()
