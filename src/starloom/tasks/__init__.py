"""`sl.task`: the decorator, signatures and native bodies."""
