"""The files of each job's flight record, which every later release must read.

Readers pass over what is torn, and over kinds and trailing fields that they do not know. `timeline`, `notes`,
`usage`, `exit_record` and `secrets` each read some of the files, and describe them.
"""
