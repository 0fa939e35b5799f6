"""Faulty: functions that end or hold up their process, each on one shape."""

import ctypes
import os
import sys
import time

import plain_torch as right
import torch


def on_one_shape(misdeed):
    def log_softmax(x, dim, half_to_float=False):
        print('{"noise": ')
        os.write(1, b"\x1b[2J noise\n")
        if x.shape == (4, 513):
            misdeed()
        return right.log_softmax(x, dim, half_to_float)

    return log_softmax


segfaults = on_one_shape(lambda: ctypes.string_at(0))
exits = on_one_shape(lambda: os._exit(0))
calls_sys_exit = on_one_shape(lambda: sys.exit(0))
hangs = on_one_shape(lambda: os.path.exists("fixed") or time.sleep(3600))
runs_out_of_memory = on_one_shape(lambda: torch.empty(2**50))
