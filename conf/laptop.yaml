# One developer, on loopback with no token: `execd --config conf/laptop.yaml`.

# Few idle processes, and little disk.
pool_size: 1
max_sessions: 32
upper_max_bytes: 4GiB
upper_total_max_bytes: 16GiB
scratch_max_bytes: 1GiB

# Forgotten sessions end by themselves.
idle_timeout: 2h
