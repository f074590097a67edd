#!/bin/bash
# One node, on threads:  sbatch single_node.sbatch atlas.yaml [--set KEY=VALUE]...
# The run takes its threads and its memory budget from the allocation. If it is cut short, submit it again.
#SBATCH --job-name=scdimred
#SBATCH --cpus-per-task=8
#SBATCH --mem=16G
#SBATCH --time=02:00:00
set -euo pipefail

exec scdimred run "$@"
