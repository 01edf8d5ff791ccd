# POSTGRES_PASSWORD=... docker compose up
services:
  bellwire:
    build: .
    ports:
      - "50057:50057"
    environment:
      BELLWIRE_DATABASE: postgresql://bellwire@postgres/bellwire
      PGPASSWORD: ${POSTGRES_PASSWORD:?choose a password}
    volumes:
      - data:/data
    depends_on:
      postgres:
        condition: service_healthy
    restart: unless-stopped
    stop_grace_period: 2m

  postgres:
    image: postgres:17
    environment:
      POSTGRES_USER: bellwire
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password}
    volumes:
      - postgres:/var/lib/postgresql/data
    healthcheck:
      test: ["CMD", "pg_isready", "--host", "127.0.0.1", "--username", "bellwire"]
      interval: 2s
      retries: 30
    restart: unless-stopped

volumes:
  data:
  postgres:
