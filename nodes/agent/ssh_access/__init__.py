"""Allowing ssh to a node only for users who have a job there, as pam_slurm_adopt does.

    pam_setup.py    the node's PAM configuration, which an admin has it write once
    rules.py        the script in the spool that PAM then runs, with those who are always allowed
    login.py        what that script runs for anyone else: refuse, or have the session adopted
    choice.py       which of a user's jobs the session joins

A login needs the job's shepherd (../job/ssh_sessions.py), but neither the daemon nor the portal.
"""
