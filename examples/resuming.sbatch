#!/bin/bash
#SBATCH --time=1:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

# Two minutes before the time limit, the job goes back into the queue. Slurm then sends SIGTERM, on
# which a save in progress finishes.
trap 'scontrol requeue "$SLURM_JOB_ID"; wait' USR1
srun --kill-on-bad-exit python resuming.py "checkpoints-$SLURM_JOB_ID" "$@" &
wait $!
