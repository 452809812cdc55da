#!/bin/bash
# Wrong on purpose: it joins the numbers.
tr -d '\n' <numbers >sum
