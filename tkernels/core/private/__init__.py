"""Every use of torch's and Triton's private names. Tests fail clearly when a release changes one."""
