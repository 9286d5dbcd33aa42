"""`doctor`: `probes` gather facts in processes of their own, and `checks` turn those into findings."""
