#!/bin/bash
# One run for each sample, as a job array. samples.txt holds one path a line:
#   sbatch --array=1-$(wc -l <samples.txt) samples.sbatch atlas.yaml samples.txt
# Submitting it again redoes only the samples that are unfinished or have changed.
#SBATCH --job-name=scdimred-sample
#SBATCH --cpus-per-task=2
#SBATCH --mem=4G
#SBATCH --time=00:30:00
set -euo pipefail

sample=$(sed -n "${SLURM_ARRAY_TASK_ID}p" "$2")
name=$(basename "$sample")
# The line number keeps samples apart whose files share a name.
exec scdimred run "$1" --set "input=$sample" --out "results/$SLURM_ARRAY_TASK_ID-${name%.*}"
