"""talk.py SECONDS HOST: task 0, on HOST, gets a message from the other task by plain TCP.

Both then wait for SECONDS, and print `talked`.
"""

import os
import socket
import sys
import time

seconds, host = float(sys.argv[1]), sys.argv[2]
job, step = int(os.environ["SLURM_JOB_ID"]), int(os.environ["SLURM_STEP_ID"])
port = 20000 + (job * 50 + step) % 10000

if os.environ["SLURM_PROCID"] == "0":
    listener = socket.create_server(("", port))
    connection, _ = listener.accept()
    connection.recv(1)
else:
    while (connection := socket.socket()).connect_ex((host, port)):
        time.sleep(0.05)
    connection.send(b"data")
time.sleep(seconds)
print("talked")
