"""Importing this does to a forked command what nohup does to a new one."""

import signal

signal.signal(signal.SIGHUP, signal.SIG_IGN)
