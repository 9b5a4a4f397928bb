-- Fails whenever Redis refuses writes. The key never exists, so nothing is stored or synced.

redis.call('SET', PREFIX .. 'ping', 1, 'XX')
return now
