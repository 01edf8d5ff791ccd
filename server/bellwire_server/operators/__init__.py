"""Pure tensor maths: no state and no I/O.

Time is the first dimension, and any others broadcast. Index t is the step from state t to state
t + 1. `discounts` hold γ, and are zero where that step terminates. `lambdas` and `traces` say how
much of step t + 1 flows back into step t, and are zero where a sequence is cut.
"""
