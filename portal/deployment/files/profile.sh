# qsub, sbatch and the rest.
for fairway_commands in %%{commands}; do
    [ ! -d "$fairway_commands" ] || PATH=$fairway_commands:$PATH
done
unset fairway_commands
