# A cache that keeps its CPU through restarts, and a web server on the CPUs that are left.
# It needs the runtime "berth": sudo berth setup docker --write
name: shop

services:
  redis:
    image: redis:7
    runtime: berth
    restart: unless-stopped
    annotations:
      berth.cores: "1"
      berth.hold: shop-redis

  # Only containers under berth leave a reserved CPU.
  web:
    image: nginx:1
    runtime: berth
    restart: unless-stopped
    ports:
      - "8080:80"
