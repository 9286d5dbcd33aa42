"""Pure decisions. Nothing here reads a clock or does I/O.

Only `step` changes the state, and only an observation sets its clock. Each goes through these stages:

1. Who holds what, and who waits for whom: `accounting`, `overcommit`, `moves`, `pid_matching`,
   `foreign_activity` and `dependencies`.
2. Which call goes ahead, waits or fails, and whose memory comes back: `pressure.waiters`, with `retry`,
   `fallback`, `restore`, `first_use`, `new_contexts` and `promotion`.
3. In a deadlock, who is parked, gets host RAM or fails: `pressure.relief`, with `deadlock` and `overflow`.
4. Which queued job starts, and where: `queue.admission`, with `order`, `placement` and `prestart`.
5. Who else is parked, and by how much: `pressure.preemption`, with `victims` and `parkability`.
6. Who is asked to empty a cache: `pressure.caches`.
"""
