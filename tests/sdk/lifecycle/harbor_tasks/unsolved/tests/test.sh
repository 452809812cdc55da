#!/bin/bash
sum=$(cat /app/sum)
echo "the sum is $sum"
echo $((sum == 6)) >/logs/verifier/reward.txt
