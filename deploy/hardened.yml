# Security settings for every segbridge container. The other compose files extend this service.
services:
  hardened:
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    pids_limit: 2048
    init: true
