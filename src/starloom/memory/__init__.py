"""Runs tasks on accelerators and moves their data: everything that the back ends share."""
