"""Every duration by which the core decides. Read them as `tuning.NAME`, so that a test can shorten one."""

# Activity
BUSY_SECONDS = 3.0  # GPU work this recent means that more is coming
QUIET_SECONDS = 0.5  # no GPU work for this long, and a process may be waiting for another
HEARTBEAT_SECONDS = 1.0  # a waiting call that is silent for this long has been stopped
DEPARTURE_SECONDS = 2.0  # the driver frees a dead process's memory after it stops listing the process
LONGEST_DEPARTURE_SECONDS = 30.0  # from a process's end until the driver has freed its memory
RAM_LAG_SECONDS = 10.0  # in which a restored process gives back the host RAM that its data was in

# Foreign processes and unlisted memory
OWN_FOREIGN_PEAK_SECONDS = 60.0  # room is reserved for the peak of this user's own foreign process
FOREIGN_IDLE_SECONDS = 60.0  # after this, foreign processes are no longer expected to grow or to end
DESKTOP_SECONDS = 5.0  # idle unlisted memory is then a display's; NVML averages load over up to a second
LARGE_DESKTOP_SECONDS = 300.0  # the same, for more memory than a desktop usually takes

# Reservations for running jobs
SIZE_SETTLED_SECONDS = 2.5  # no growth for this long, and a job's size counts as known
STEADY_WORK_SECONDS = 0.5  # the same, counting only GPU work, for a job that can be parked if that is wrong
MOST_GROWTH_SECONDS = 30.0  # a job that goes on growing holds up others' first use for no longer
LATE_PEAK_SECONDS = 30.0  # no growth for this long, and nothing is reserved for a late peak
STARTING_SECONDS = 60.0  # a guessed size is reserved for this long after the start
BEFORE_FIRST_USE_SECONDS = 5.0  # room is reserved for a job of unknown size that has not asked for its GPU
IDLE_RESERVATION_SECONDS = 300.0  # idle for this long, and a job's learned peak is no longer reserved

# Starting jobs
CPU_LAG_SECONDS = 0.5  # a job this young does not show in the CPU load yet
CPU_PACING_SECONDS = 15.0  # on a full CPU, the time between the starts of unrelated jobs
LEAST_LEAD_SECONDS = 2.0  # a job that reaches its GPU sooner gains nothing from a prestart
EXIT_SECONDS = 4.0  # an exit that takes longer may be hanging, so its memory is not counted on
SHORT_JOB_SECONDS = 300.0  # after a longer job, overlapping its exit gains too little for that risk

# New contexts in a job with many processes: the time, with none let in or ended, after which more are let in
QUIET_WORKERS_SECONDS = 2.0  # if those with a context do nothing, as at a barrier
BUSY_WORKERS_SECONDS = 10.0  # if they are at work, and none lacks memory
CROWDED_WORKERS_SECONDS = (
    30.0  # if contexts take half of the GPU, or one lacks memory and the rest do nothing
)

# Waiting calls and caches
RETRY_SECONDS = 2.0  # between retries of a failed call, if nothing seems to have changed
ANSWERED_SECONDS = 10.0  # room is reserved for a call that was told to go for no longer
RECLAIM_INTERVAL_SECONDS = 2.0  # at least, between requests to one process for its caches
REGROW_SECONDS = 1.5  # in which a busy process may take back the cache that it gave up

# Dependencies between jobs
LIKELY_DEPENDENCY_SECONDS = 2.0  # asleep on another job for this long, a job may be parked or joined
PROVEN_DEPENDENCY_SECONDS = 30.0  # then a call may be failed; and a mere connection counts as likely
DEPENDENT_CACHE_SECONDS = 5.0  # for a holder that waits for the waiter to empty its caches

# Parking
DEADLOCK_PARK_SECONDS = 0.1  # a deadlock must outlast this: a waiter's other threads may be about to free
CACHE_WAIT_SECONDS = 1.0  # the longest wait for a cache, which is cheaper to give up than to move
LEAST_IDLE_SECONDS = 0.5  # however short --idle-after is
LONG_WAIT_SECONDS = 20.0  # a call that has waited this long may have its process parked
LONG_WAIT_JITTER_SECONDS = 10  # added by pid, so that two users' governors do not both give way
BACKOFF_SECONDS = 1.0  # after a park or restore that was not obeyed; doubled for each in a row
UNRESPONSIVE_SECONDS = 300.0  # a process that keeps ignoring them counts as unparkable for this long

# Taking turns
INTERACTIVE_IDLE_SECONDS = 1.0  # the default --idle-after of a service or a notebook kernel
LEAST_STAY_SECONDS = 5.0  # however quickly a process moves
MOST_STAY_SECONDS = 600.0  # however slowly
PRIORITY_WAIT_SECONDS = 10.0  # in the queue, before those of a lower priority are parked for a job
GROWTH_PAUSE_SECONDS = 3.0  # a process that lacks room again this soon is growing, so more is parked for it
PROMPT_SECONDS = 1.5  # a shorter wait for others to give way gets no notice
INTERACTIVE_RECLAIM_SECONDS = (
    120.0  # between requests for the caches of a service or kernel that has not grown
)
KEEP_COPY_SECONDS = 600.0  # after its last move, a process that takes turns keeps its host copy

# Restoring
PROBE_SECONDS = 3.0  # in which a new governor finds out whether the driver can map host RAM
RESTORE_WAIT_SECONDS = 60.0  # then a restore lets others pass, and expects nothing of idle holders
MOST_RESTORE_DELAY_SECONDS = 3600.0  # for which a process that is parked again and again yields to growth
UNASKED_RESTORE_SECONDS = 600.0  # of an unused GPU; a call that bypasses the shim cannot ask for a restore
RESTORE_RETRY_SECONDS = 0.02  # after a restore that found no room, for each such in a row
MISSED_SECONDS = 5.0  # after several such in a row, it asks for more room than it seems to need
FOREIGN_CALM_SECONDS = 1.0  # before a restore takes room that a growing foreign process may be about to need
URGENT_SECONDS = 3.0  # a signalled process waits for room: the signal may be ending its neighbours too

# Overflow to host RAM
OVERFLOW_SECONDS = 1.0  # a deadlock must outlast this, unless the process has overflowed already
OVERFLOW_DOUBT_SECONDS = 5.0  # the same, while another thread of a waiter is at work
FOREIGN_OVERFLOW_SECONDS = 10.0  # a job with --overflow waits for a busy foreign process for no longer
PROMOTE_SECONDS = 1.0  # for which the room must stay free; doubled for each promotion that was in vain
MOST_PROMOTE_SECONDS = 60.0  # the limit of that; a promotion that is undone sooner was in vain

# Failing a call in a deadlock
DEADLOCK_FAIL_SECONDS = 2.0  # for caches to be emptied
DEADLOCK_DOUBT_SECONDS = 30.0  # for a working thread, or an idle parent or child, to free something
RESTART_SECONDS = 30.0  # a supervisor that has not ended its job by then is stopped
PUBLISH_WAIT_SECONDS = 30.0  # a wait this long is shown to other users' governors
CROSS_USER_DEADLOCK_SECONDS = 60.0  # by then, a process that could be parked has been

# Notices
NOTICE_REPEAT_SECONDS = 300.0  # a job that waits at every step must not fill its log with notices
CPU_NOTICE_SECONDS = 3.0  # a shorter wait for the CPU is only the pacing of starts
IDLE_NOTICE_SECONDS = 30.0  # before a queued job is told that the job in its way is idle
