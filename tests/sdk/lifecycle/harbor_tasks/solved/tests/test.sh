#!/bin/bash
sum=$(curl -fs --retry 60 --retry-delay 1 --retry-connrefused localhost/sum)
echo "the server said $sum"
echo $((sum == 6)) >/logs/verifier/reward.txt
