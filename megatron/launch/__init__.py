"""Starts the ranks of a job, or recognises that another launcher has started this process as one.

A command first calls `ranks.current_rank`. If the process is a rank already, under torchrun, srun, mpirun or Deepy's
own launcher, it does its work inside `failures.run_as_rank`. Otherwise it calls `launcher.launch`, which runs the same
command on every rank.
"""
