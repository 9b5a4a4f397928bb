"""A replica that holds reservations, and an ingress's end of the link to one.

docs/reservations.md has the claim, and metering/bound/reserved the looks that it rests on.

    terms.py     What is reserved, and the frozen costs and the pace that follow from it.
    messages.py  What crosses the link. All of it bears a public time.
    slices.py    One scheduler for each reserved party, and one for everyone else.
    inputs.py    Requests, cancellations and levels, which wait for their times.
    jobs.py      Grammars' masks and adapters, which are made ready beside the steps.
    lanes.py     The requests of one slice, or of everyone else, from their entry to their end.
    stepper.py   One step on the model clock, from its inputs to its reports.
    status.py    What the autoscaler and the operator are told.
    driver.py    Runs those steps on the built-in engine's thread.
    modelled.py  Stands in for that engine in a simulation, and simulation.py for a replica.
    host.py      The replica's end of its feeds.
    feed.py      An ingress's end of one feed, and replicas.py all those of a pool.
"""
