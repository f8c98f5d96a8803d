apiVersion: v2
name: berth
description: Starts pods' containers on CPUs of their own
version: 0.1.1
