"""The worker process, which joins the scheduler to the devices and to the host's messages."""
