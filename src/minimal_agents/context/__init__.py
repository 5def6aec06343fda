"""Makes each request from the state. Nothing else in the runtime makes one."""
