"""The kernel: all the code that the proof in docs/leakage.md is about.

It imports nothing else of Sordino's. That page lists what its callers must do right.
Read it in this order:

    look.py      A look, the prices of all six kinds, and the purse that pays for one.
    schedule.py  The pace, the levels, the tiers and the frames. All of it is public.
    pacing.py    When one request's first token is due.
    gate.py      When each later look is taken, and which kind it is.
    stream.py    The only way from a replica's tokens to a client.
    hold.py      The bits and tokens that a stream may spend, as the ledger has granted them.
    levels.py    What a tick costs the pool, and what an ingress knows of past ticks.
    call.py      When a call's headers, refusal and end leave. It uses clock.py, for the front's
                 clock, turns.py, for the order at the ledger, permits.py, flex.py and tasks.py.
    ledger.py    The budgets in Redis, with the values in budget.py and the scripts in lua/.

reserved/ holds what a second proof adds, which hides a reserved party altogether.
"""
