"""What the second proof, in docs/reservations.md, adds to the kernel: hiding a reserved party.

It uses `Look` and `Purse`, and nothing in the first proof uses it. Read it in this order:

    stalls.py       The looks at whether something came by its public time, and what follows a miss.
    model_clock.py  When a replica's steps start and end, and when their outputs may leave.
    reports.py      The only way from such a replica's outputs into an ingress.
    allowances.py   The bits for those looks, bought in advance with lua/stalls.lua.
"""
