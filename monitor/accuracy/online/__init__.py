"""Checks calls while training runs.

    training:  collector -> sender -> outbox (a bounded queue) -> parcels -> courier (a process)
    between:   gRPC, or a shared directory. Either way a parcel ends as a file in the inbox
    checker:   inbox -> arrivals (a forward with its backward) -> verdicts

A parcel is sent until it is in the inbox, and stays there until its calls are in the result files.
"""
