#!/bin/bash
echo $(($(paste -sd+ numbers))) >sum
nohup python3 -m http.server 80 >/dev/null 2>&1 &
